"""The public names. Removing one breaks users' programs, and adding one is a promise."""

import tonnage

PUBLIC = """
    LLM LLMEngine AsyncLLMEngine EngineArgs AsyncEngineArgs plan __version__
    SamplingParams RequestOutputKind StructuredOutputsParams GuidedDecodingParams PoolingParams PoolerConfig
    TextPrompt TokensPrompt LoRARequest RequestOutput CompletionOutput Logprob
    PoolingOutput EmbeddingOutput ClassificationOutput ScoringOutput
    PoolingRequestOutput EmbeddingRequestOutput ClassificationRequestOutput ScoringRequestOutput
    TonnageError InputError DoesNotFitError OverloadedError EngineDeadError
"""


def test_the_public_names_are_these_and_each_can_be_imported():
    assert sorted(tonnage.__all__) == sorted(PUBLIC.split())
    assert all(getattr(tonnage, name) for name in tonnage.__all__)
