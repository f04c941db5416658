"""A /proc and a /sys in a folder, spelled as Linux spells them."""

from tonnage.planner.hardware.linux import Machine


def fake_machine(root, files=(), *, cgroup="", mounts=()):
    """`files` are by their paths under `root`. A mount is (its part of the file system, point, type, options)."""

    def escaped(path):
        return str(path).replace(" ", r"\040")

    lines = ["21 1 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw"] + [
        f"30 21 0:26 {escaped(part)} {escaped(root / point)} rw,nosuid shared:4 master:2 - {kind} none {options}"
        for part, point, kind, options in mounts
    ]
    standard = {
        "proc/meminfo": "MemTotal:       16777216 kB\nMemFree:  1024 kB\nMemAvailable:    8388608 kB",
        "proc/self/status": "Name:\tpython\nVmRSS:\t   51200 kB\nRssAnon:\t   40960 kB",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": "\n".join(lines),
    }
    for name, content in (standard | dict(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return Machine(root / "proc", root / "sys")
