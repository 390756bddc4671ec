"""Keys and values in fewer bits."""

import mlx_qnext as qn
from tests.support import (
    assert_close,
    relative_error,
    tiny,
    user,
)


def test_fewer_bits_stay_near_transformers_and_keep_the_demo_right(tiny_folder):
    expected, errors = tiny.reference("dense")["prefill"][-1], []
    for bits in (8, 4):
        logits = qn.load(tiny_folder("dense"), kv_bits=bits).forward(tiny.TOKENS).logits
        errors.append(relative_error(logits, expected))
        reply = qn.load("demo", kv_bits=bits).chat([user("Repeat: the red cat")], temperature=0)
        assert "the red cat" in reply.text
    assert 1e-5 < errors[0] < 0.01 and errors[0] < errors[1] < 0.1


def test_a_buffer_that_grows_keeps_what_it_holds(tiny_folder):
    engine, tokens = qn.load(tiny_folder("dense"), kv_bits=8), tiny.TOKENS * 11
    engine.forward(tokens[:250], sequence_id="a")
    grown = engine.forward(tokens[250:], sequence_id="a")
    assert_close(grown.logits, engine.forward(tokens).logits, 1e-3)
