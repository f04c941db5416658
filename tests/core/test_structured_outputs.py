from tonnage.core.api.structured_outputs import GuidedDecodingParams


def test_optional_fields_that_ask_for_nothing_give_no_constraint():
    assert GuidedDecodingParams.from_optional(json=None, json_object=False, backend="outlines") is None
    assert GuidedDecodingParams.from_optional(json={}, json_object=False) == GuidedDecodingParams({}, json_object=False)
