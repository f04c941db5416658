"""The protocols of agents, OpenAI's Responses and Anthropic's Messages, as translators over the chat service."""
