import socket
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
    assert (kind, images) == ("launch", [[file, b"digest", 3, 9] for file in files])
    assert np.array_equal(array, states) and receiver.receive() == ("read", None)
