import base64
import io

import pytest
from PIL import Image

from tests.support.client import assistant, user
from tests.support.wire import failing, whole


def picture(kind, mode="RGB", colour="red", label=None):
    Image.new(mode, (8, 6), colour).save(file := io.BytesIO(), kind)
    return part(
        f"data:image/{label or kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    )


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def images_in(body):
    parts = (each for m in body["messages"] if type(m["content"]) is list for each in m["content"])
    urls = [each["image_url"]["url"] for each in parts if each["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


@pytest.fixture
async def pair(lab):
    """Its server reads what llama.cpp reads."""
    server, proxy = await lab.pair()

    async def answer(*call):
        try:
            is_readable = {each.format for each in images_in(server.requests[-1].body)} <= {
                "PNG",
                "JPEG",
            }
        except (OSError, ValueError, IndexError):
            is_readable = False
        refusal = failing(400, "Failed to load image or audio file")
        await (whole(content="Red.") if is_readable else refusal)(*call)

    server.replaced_routes["/v1/chat/completions"] = answer
    return server, proxy


@pytest.mark.parametrize(
    "image",
    [picture("WEBP"), picture("WEBP", label="png"), picture("AVIF"), picture("TIFF")],
    ids=["webp", "mislabelled", "avif", "tiff"],
)
async def test_the_model_gets_the_picture_in_a_format_that_it_reads(pair, image):
    server, proxy = pair
    for sent in (2, 3):  # The second needs no refusal first.
        assert (await proxy.chat([user([image, picture("JPEG")])])).content == "Red."
        converted, untouched = images_in(server.requests[-1].body)
        assert (converted.size, converted.getpixel((0, 0))[0] > 240) == ((8, 6), True)
        assert (untouched.format, len(server.requests)) == ("JPEG", sent)


async def test_what_was_transparent_is_white(pair):
    server, proxy = pair
    await proxy.chat([user([picture("WEBP", "RGBA", (0, 0, 0, 0))])])
    assert images_in(server.requests[-1].body)[0].getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,AAAA",
        "data:image/svg+xml,<svg/>",
        picture("PNG")["image_url"]["url"][:70],
        "https://pictures.invalid/gone.png",
    ],
)
async def test_one_that_cannot_be_read_blocks_no_later_turn(pair, url):
    server, proxy = pair
    history = [user([part(url)]), assistant("Hm."), user([picture("PNG")])]
    assert (await proxy.chat(history)).content == "Red."
    sent = server.requests[-1].body
    assert ("could not be read" in str(sent["messages"][0]), len(images_in(sent))) == (True, 1)
