"""A served model whose prompts are noted, and whose output can be scripted."""

from dataclasses import replace

import openai
from transformers import AutoTokenizer

import sglang_repro as sgl
from sglang_repro.runtime.requests.generate import TextRequest
from sglang_repro.runtime.requests.input_processor import InputProcessor

ASK = [{"role": "user", "content": "Which fox?"}]


def reply(content):
    return {"role": "assistant", "content": content}


class Model:
    """Notes the tokens of each prompt, and writes `script` before anything of its own."""

    def __init__(self, engine, folder, url):
        self.engine, self.judge = engine, AutoTokenizer.from_pretrained(folder)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.url, self.prompts, self.script = url, [], []

    def text(self, messages, **how):
        return self.judge.apply_chat_template(messages, tokenize=False, **how)

    def ids(self, messages, **how):
        return self.judge.apply_chat_template(messages, return_dict=False, **how)

    def opened(self, messages, **how):
        return self.ids(messages, add_generation_prompt=True, **how)

    def begun(self, content):
        return self.ids([*ASK, reply(content)], continue_final_message=True)

    def will_write(self, text, ends=True):
        self.script = self.engine.tokenizer.encode_piece(text) + [2] * ends

    def chat(self, messages=ASK, **fields):
        fields = {"max_tokens": 200, "seed": 0} | fields
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=fields)

    def run(self, *statements, **settings):
        def program(s):
            for statement in (sgl.user(ASK[0]["content"]), *statements):
                s += statement

        return sgl.function(program).run(**{"backend": self.engine, "max_new_tokens": 60} | settings)


def scripting(served, monkeypatch):
    generate, process = InputProcessor.generate, TextRequest.process_output

    def noted(self, *args, **kwargs):
        request = generate(self, *args, **kwargs)
        served.prompts.append(list(request.sequences[0].tokens))
        return request

    def scripted(self, sequence, chunk, outputs, now):
        if outputs and served.script:
            token, mask = served.script.pop(0), sequence.allowed
            if mask is None or mask[token // 8] >> token % 8 & 1:
                outputs = [replace(outputs[0], token=token)]
        return process(self, sequence, chunk, outputs, now)

    monkeypatch.setattr(InputProcessor, "generate", noted)
    monkeypatch.setattr(TextRequest, "process_output", scripted)
    served.script = []
    return served
