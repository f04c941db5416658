"""What the kernel says about processes."""

import os

import psutil


def children():
    return {child.pid for child in psutil.Process(os.getpid()).children()}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening_hosts(pids):
    connections = (each for pid in pids for each in psutil.Process(pid).net_connections("tcp"))
    return {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == psutil.CONN_LISTEN}
