import pytest

from tonnage.core.errors import InputError
from tonnage.core.sizes import GIB
from tonnage.planner.catalogue import CATALOGUE, find_gpu, recognize_gpu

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
        ("6000", "'RTX 6000 Ada' or 'RTX A6000' or 'RTX PRO 6000 Blackwell'"),
        ("4090 48GB", "24GiB, or name one of RTX 4090"),
        ("RTX 3090 Ti", "RTX 3090"),
        ("voodoo", "T4, RTX A4000"),
        ("24", "--gpu 24GiB"),
    ],
)
def test_a_doubtful_name_lists_the_candidates(typed, candidates):
    with pytest.raises(InputError, match=candidates):
        find_gpu(typed)
    assert recognize_gpu(typed) is None
