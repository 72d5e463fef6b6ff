"""Puts a trainer into TRL's own tool loop, for a model that was never taught to call tools."""

from unittest import mock


def calling_tools(trainer, turns, answer, calls_again=lambda ids: True):
    """In here each completion counts as a call of one tool, whose result is `answer(the completion's tokens)`."""

    def look_up(ids):
        return answer(ids)

    def parse(tokenizer, ids, **ignored):
        call = {"type": "function", "function": {"name": look_up.__name__, "arguments": {"ids": list(ids)}}}
        return {"role": "assistant", "content": tokenizer.decode(ids)} | (
            {"tool_calls": [call]} if calls_again(ids) else {}
        )

    def describe(*args, tools=None, **kwargs):
        return render(*args, **kwargs)  # The prompt does not list the tool.

    render = trainer.processing_class.apply_chat_template
    trainer.processing_class.apply_chat_template = describe
    trainer.tools = trainer._standalone_tools = [look_up]
    trainer.max_tool_calling_iterations = turns - 1
    trainer._tokenizer.response_template = {}
    return mock.patch("trl.trainer.grpo_trainer.parse_response", parse)
