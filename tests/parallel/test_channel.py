import os
import socket
import subprocess
import sys
import threading

import numpy as np

from tonnage.core.sequences import PlacedImage
from tonnage.parallel.channel import Channel, encode


def test_files_follow_their_message_uncopied_and_arrive_in_their_places():
    files, states = [bytes([value]) * 500_000 for value in (1, 2)], np.arange(6, dtype=np.float32).reshape(2, 3)
    message = encode("launch", [*(PlacedImage(file, b"digest", 3, 9) for file in files), states])
    assert len(message[0]) < 300 and message[1] is files[0]
    sender, receiver = map(Channel, socket.socketpair())
    threading.Thread(target=lambda: [sender.send(each) for each in (message, encode("read"))]).start()
    kind, (*images, array) = receiver.receive()
    assert (kind, images) == ("launch", [[file, b"digest", 3, 9, 0, []] for file in files])
    assert np.array_equal(array, states) and receiver.receive() == ("read", None)


def test_values_that_json_or_utf_8_lack_arrive_unchanged():
    sender, receiver = map(Channel, socket.socketpair())
    content = [float("-inf"), os.fsdecode(b"/adapters/caf\xe9"), b"\0\xff", None]
    sender.send(encode("output", content))
    assert receiver.receive() == ("output", content)


def test_a_message_that_is_cut_short_is_a_hang_up():
    sender, receiver = map(Channel, socket.socketpair())
    sender.send((encode("output", [1, 2, 3])[0][:-1],))
    sender.close()
    assert receiver.receive() is None


def test_one_rank_needs_no_msgpack():
    script = "import sys; sys.modules['msgpack'] = None; import tonnage.engine.loop.core, tonnage.parallel.start"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
