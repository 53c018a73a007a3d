import random
from collections import Counter

from proxy.caching.steady_prompts import SteadyPrompts
from tests.support.client import assistant, bearer, user

RULES = [f"Rule {n} is to be careful with the files of the user." for n in range(12)]


def system(folder="/one", commits=("a1 Begin",)):
    lines = [*RULES[:6], "", "Recent commits:", *commits, "", f"Folder: {folder}", *RULES[6:]]
    return {"role": "system", "content": "\n".join(lines)}


async def sent(pair, *messages, headers=None):
    server, proxy = pair
    await proxy.chat(list(messages), headers)
    return server.requests[-1].body["messages"]


async def test_nothing_moves_by_default(lab):
    pair = await lab.pair()
    for folder in ("/one", "/two"):
        assert await sent(pair, system(folder), user("Hi")) == [system(folder), user("Hi")]


async def test_lines_that_varied_move_to_the_first_user_message(lab):
    pair = await lab.pair(model={"steady_prompt": True})
    assert await sent(pair, system(), user("Hi")) == [system(), user("Hi")]
    second = await sent(pair, system("/two", ["b2 More"]), user("Hi"))
    third = await sent(pair, system("/three", ["c3 Mend", "b2 More"]), user("Go"))
    assert second[0] == third[0]
    assert third[1] == user(
        "<system-message>\nRecent commits:\nc3 Mend\nb2 More\nFolder: /three\n</system-message>"
        "\n\nGo"
    )


async def test_a_conversation_keeps_the_layout_that_it_began_with(lab):
    pair = await lab.pair(model={"steady_prompt": True})
    first = await sent(pair, system(), user("Hi"))
    await sent(pair, system("/two"), user("Hello"))
    assert (await sent(pair, system(), user("Hi"), assistant("Yes"), user("More")))[:2] == first
    assert "Folder: /one" in (await sent(pair, system(), user("Anew")))[1]["content"]


async def test_clients_and_agents_are_learned_apart(lab):
    config = {"clients": {"ann": "ANN", "bob": "BOB"}}
    pair = await lab.pair(model={"steady_prompt": True}, config=config)
    other = {"role": "system", "content": "\n".join([RULES[0], *["Write a title."] * 30])}
    await sent(pair, system(), user("Hi"), headers=bearer("ANN"))
    assert (await sent(pair, system("/two"), user("Hi"), headers=bearer("BOB")))[1] == user("Hi")
    assert await sent(pair, other, user("Hi"), headers=bearer("ANN")) == [other, user("Hi")]


async def test_a_system_message_after_the_users_words_comes_before_them(lab):
    server, proxy = await lab.pair(model={"steady_prompt": True})
    for words, folder in (("Hi", "/one"), ("Go", "/two")):
        body = {"model": "sim", "max_tokens": 99, "messages": [user(words), system(folder)]}
        await proxy.post("/v1/messages", body)
    (message,) = server.requests[-1].body["messages"]
    assert message["content"].startswith(f"<system-message>\n{RULES[0]}")
    assert message["content"].endswith("Folder: /two\n</system-message>\n\nGo")


async def test_reminders_that_never_vary_come_before_the_lines_that_do(lab):
    pair = await lab.pair(model={"steady_prompt": True})
    steady = "<system-reminder>\nSign your commits.\n</system-reminder>"
    for name in ("one", "two"):
        status = f"<system-reminder>\nBranch:\n{name}\n</system-reminder>"
        messages = await sent(pair, system(name), user(f"{status}\n\n{steady}\n\nHi"))
    moved = "<system-message>\nFolder: two\n</system-message>"
    assert messages[1] == user(f"{steady}\n\n{moved}\n\n{status}\n\nHi")


async def test_no_line_is_lost_or_stale():
    chance, prompts = random.Random(1), SteadyPrompts()
    for number in range(200):
        lines = [each for each in RULES * 2 if chance.random() < 0.97]
        for _ in range(chance.randrange(4)):
            lines.insert(chance.randrange(len(lines)), chance.choice([f"Day {number}", "", "```"]))
        cut = chance.randrange(len(lines))
        opening = [
            {"role": "system", "content": "\n".join(lines[:cut])},
            {"role": "developer", "content": [{"type": "text", "text": "\n".join(lines[cut:])}]},
        ]
        messages, _ = await prompts.steadied("me", [*opening, user("Hi")])
        contents = (each["content"] for each in messages)
        texts = (each if isinstance(each, str) else each[0]["text"] for each in contents)
        shown = Counter("\n".join(texts).split("\n"))
        for added in ("", "<system-message>", "</system-message>"):
            del shown[added]
        assert shown == Counter(filter(None, [*lines, "Hi"]))
