import pytest

from tonnage.core.errors import InputError
from tonnage.core.sizes import GIB
from tonnage.planner.hardware.gpus import CATALOGUE, find_gpu, find_gpus, recognize_gpu

NAMES = {
    "RTX 4090": ["4090", "rtx4090", "RTX_4090", "NVIDIA GeForce RTX 4090", "4090 24G", "rtx-4090-24gb"],
    "H100 80GB": ["h100", "H100-80GB", "NVIDIA H100 80GB HBM3", "h100_sxm", "H100-SXM5-80GB", "h10080gb"],
    "H100 80GB PCIe": ["NVIDIA H100 PCIe"],
    "H100 NVL": ["h100-nvl", "H100 94GB"],
    "A100 40GB": ["NVIDIA A100-SXM4-40GB", "a100-40g", "A100-PCIE-40GB", "a100 40", "A100 40 GiB"],
    "V100 32GB": ["Tesla V100-SXM2-32GB"],
    "T4": ["nvidia-tesla-t4"],
    "L40": ["l40"],
    "L40S": ["L40s", "NVIDIA L40S 48GB"],
    "A10G": ["a10g", "A10G 24GB"],
    "RTX A6000": ["a6000"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation", "6000ada"],
    "RTX PRO 6000 Blackwell": ["rtx pro 6000", "RTXPRO6000", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "RTX 3060 12GB": ["3060"],
    "RTX 3060 8GB": ["3060 8g"],
    "RTX 3090 Ti": ["3090ti", "3090Ti", "NVIDIA GeForce RTX 3090 Ti", "3090-ti-24gb"],
    "RTX 2080 Ti": ["2080ti"],
    "RTX 3080 10GB": ["3080"],
    "RTX 4060 Ti 16GB": ["4060ti16gb", "4060ti 16G", "RTX 4060 Ti (16 GB)"],
    "RTX 4070 Super": ["4070s", "4070 SUPER"],
    "RTX 4070 Ti Super": ["4070tis", "4070 Ti S", "NVIDIA GeForce RTX 4070 Ti SUPER"],
    "RTX 4090 D": ["4090d", "NVIDIA GeForce RTX 4090 D"],
    "RTX 4090 Laptop": ["NVIDIA GeForce RTX 4090 Laptop GPU", "4090 mobile", "4090m", "4090 16GB"],
    "RTX 5090 D V2": ["5090dv2"],
    "Titan RTX": ["NVIDIA TITAN RTX", "rtx titan"],
    "H200": ["NVIDIA H200 NVL"],
    "GH200 96GB": ["gh200", "NVIDIA GH200 480GB", "NVIDIA GH200 120GB"],
    "GH200 144GB": ["NVIDIA GH200 144G HBM3e"],
    "B300": ["NVIDIA B300 SXM6 AC"],
    "DGX Spark": ["spark", "dgx-spark", "GB10", "NVIDIA GB10"],
    "Jetson AGX Thor": ["NVIDIA Thor"],
    "MI300X": ["AMD Instinct MI300X", "mi300x"],
}


@pytest.mark.parametrize(("typed", "name"), [(typed, name) for name in NAMES for typed in [name, *NAMES[name]]])
def test_a_gpu_is_known_by_the_names_that_people_type(typed, name):
    assert find_gpu(typed).name == name


def test_every_name_finds_its_own_card():
    assert all(find_gpu(name) == gpu == recognize_gpu(name) for name, gpu in CATALOGUE.items())


def test_a_size_describes_another_gpu():
    assert find_gpu("24GiB").total_bytes == 24 * GIB and find_gpu("20 GB").total_bytes == 20 * 10**9


@pytest.mark.parametrize(
    ("typed", "candidates"),
    [
        ("a100", "'A100 40GB' or 'A100 80GB'"),
        ("6000", "'RTX A6000' or 'RTX 6000 Ada' or 'RTX PRO 6000 Blackwell'"),
        ("5060ti", "'RTX 5060 Ti 8GB' or 'RTX 5060 Ti 16GB'"),
        ("4090 48GB", "only with 24 GB; for this size, write --gpu 48GiB"),
        ("H200 96GB", "only with 141 GB"),
        *(
            (typed, "is not a GPU that Tonnage knows")
            for typed in ("voodoo", "24", "1080ti", "4090ti", "980m", "1060g", "2t")
        ),
    ],
)
def test_a_doubtful_name_lists_the_candidates(typed, candidates):
    with pytest.raises(InputError, match=candidates):
        find_gpu(typed)
    assert recognize_gpu(typed) is None


def test_a_list_names_cards_of_several_kinds():
    assert [gpu.name for gpu in find_gpus("2x4090, 3090+1x16GiB")] == [
        *["RTX 4090"] * 2,
        "RTX 3090",
        "GPU of 16.00 GiB",
    ]


@pytest.mark.parametrize(
    ("typed", "count", "message"),
    [
        ("4090,", None, "empty"),
        ("4090,3090", 2, "write the counts in the list"),
        ("NVIDIA GeForce RTX 4090, 24564 MiB", None, "one GPU and its memory, or two"),
        ("100x4090,100x3090", None, "from 1 to 128"),
        ("spark,4090", None, "unified"),
    ],
)
def test_a_doubtful_list_is_refused(typed, count, message):
    with pytest.raises(InputError, match=message):
        find_gpus(typed, count)
