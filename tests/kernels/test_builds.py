import pytest

from tonnage.core.errors import InputError
from tonnage.kernels.cpu import builds


@pytest.mark.parametrize(
    ("asked", "chosen"), [("", "avx512_bf16"), ("AVX512 ", "avx512_bf16"), ("avx2", "avx2"), ("portable", "portable")]
)
def test_the_variable_picks_the_best_build_of_its_width(monkeypatch, asked, chosen):
    monkeypatch.setattr(builds, "runnable_builds", lambda: ["avx512_bf16", "avx512", "avx2", "portable"])
    monkeypatch.setenv("TONNAGE_CPU_ISA", asked)
    assert builds.choose_build() == chosen


def test_a_build_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(builds, "runnable_builds", lambda: ["avx2", "portable"])
    monkeypatch.setenv("TONNAGE_CPU_ISA", "avx512")
    with pytest.raises(InputError, match="runs only avx2, portable"):
        builds.choose_build()
