"""What agents send after a compaction, an interruption or a change of model.

Each text that must reach the model is a word of the form `w1`.
"""

import itertools
import json
import re

from tests.support.client import assistant, user

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
_WITH_A_WORD = f'"arguments": {json.dumps(json.dumps({"path": "w0"}))}'


def system(text, role="system"):
    return {"role": role, "content": text}


def developer(text):
    return system(text, "developer")


def calling(*ids, arguments='{"path": "a"}', text=None, **fields):
    function = {"name": "read_file", "arguments": arguments}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return assistant(text, tool_calls=calls, **fields)


def result(identity, text):
    return {"role": "tool", "tool_call_id": identity, "content": text}


def with_image(text):
    return user(
        [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": PIXEL}}]
    )


def words_in(messages):
    return set(re.findall(r"\bw\d+\b", json.dumps(messages, indent=0).replace("\\n", " ")))


def lost_from(prompt, messages):
    return {word for word in words_in(messages) if not re.search(rf"{word}(?!\d)", prompt)}


AWKWARD = {
    "two system messages": [system("w1"), system("w2"), user("w3")],
    "a late system message": [system("w1"), user("w2"), assistant("w3"), system("w4"), user("w5")],
    "a developer": [developer("w1"), user("w2")],
    "a system message and a developer": [system("w1"), developer("w2"), user("w3")],
    "two users": [system("w1"), user("w2"), user("w3")],
    "the assistant first": [system("w1"), assistant("w2"), user("w3")],
    "two assistants": [user("w1"), assistant("w2"), assistant("w3"), user("w4")],
    "cut arguments": [user("w1"), calling("c1", arguments='{"path": "w2'), result("c1", "w3")],
    "empty arguments": [user("w1"), calling("c1", arguments=""), result("c1", "w2")],
    "an old image": [with_image("w1"), assistant("w2"), user("w3")],
    "a result whose call was compacted": [system("w1"), result("c1", "w2"), user("w3")],
    "only calls are left": [system("w1"), calling("c1"), result("c1", "w2")],
    "an interrupted call": [user("w1"), calling("c1"), user("w2")],
    "a user after a result": [user("w1"), calling("c1"), result("c1", "w2"), user("w3")],
    "a reminder after a result": [user("w1"), calling("c1"), result("c1", "w2"), system("w3")],
    "parallel calls": [user("w1"), calling("c1", "c2"), result("c2", "w2"), result("c1", "w3")],
    "words and thinking beside a call": [
        user("w1"),
        calling("c1", text="w2", reasoning_content="Hm."),
        result("c1", "w3"),
    ],
    "an empty reply": [user("w1"), assistant(""), user("w2")],
    "a reply with null content": [user("w1"), assistant(None), user("w2")],
}


def any_history(chance, length):
    word = (f"w{n}" for n in itertools.count()).__next__
    messages = []
    for _ in range(length):
        ids = [chance.choice(["call_0", f"toolu_{len(messages)}_{n}"]) for n in range(3)]
        ids = list(dict.fromkeys(ids[: chance.randint(1, 3)]))
        arguments = chance.choice(["{}", "", f'{{"path": "{word()}"}}', f'{{"path": "{word()}'])
        call = calling(*ids, arguments=arguments, text=chance.choice([None, "", word()]))
        results = [result(each, word()) for each in chance.sample(ids, len(ids))]
        messages += chance.choice(
            [
                *([user(word())], [assistant(word())], [system(word())], [developer(word())]),
                *([call, *results], [call, *results[1:]], results, [assistant("")]),
                [with_image(word()), assistant(word())],
                [user([{"type": "text", "text": word()}] * 2)],
            ]
        )
    return [*messages, user(word())] if messages[-1]["role"] == "assistant" else messages


def varied(chance, messages):
    """With thinking, results in parts and an unusual role here and there."""

    def one(message):
        role, content = message["role"], message["content"]
        if role == "assistant" and chance.random() < 0.4:
            return message | {"reasoning_content": "Hm."}
        if content and isinstance(content, str) and chance.random() < 0.25:
            parts = [{"type": "text", "text": content}] * chance.randint(1, 2)
            return message | {"content": parts}
        return (
            message | {"role": "function"} if role == "user" and chance.random() < 0.05 else message
        )

    return list(map(one, messages))


def with_distinct_words(messages):
    """Each call gets a word too, so that no part can go missing unseen."""
    text, number = json.dumps(messages), itertools.count(1)
    text = re.sub(r'"arguments": "(\{\}|\{\\"path\\": \\"a\\"\})"', lambda _: _WITH_A_WORD, text)
    return json.loads(re.sub(r"\bw\d+\b", lambda _: f"w{next(number)}", text))
