"""Which addresses belong to the public internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not all versions of Python know the first two as special. The last is a service that Azure offers its own machines.
_ALSO_INTERNAL = [ip_network(each) for each in ("192.0.0.0/24", "2001::/23", "168.63.129.16/32")]


def is_public(address: str) -> bool:
    """An IPv6 address that carries an IPv4 one counts as that one."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        carried = IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else parsed.ipv4_mapped or parsed.sixtofour
        if carried is None and parsed not in _UNICAST:
            return False
        parsed = parsed if carried is None else carried
    return parsed.is_global and not parsed.is_multicast and not any(parsed in each for each in _ALSO_INTERNAL)
