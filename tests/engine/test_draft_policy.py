"""The draft policy, on simulated machines."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from mlx_qnext.engine.draft_policy import DraftPolicy
from mlx_qnext.engine.speculation import Drafting, Speculator
from mlx_qnext.kernels.autotune import Autotuner
from mlx_qnext.model.cache import ModelCache


def simulate(policy, acceptance, cost, tokens=6000, seed=0, lone=1, most=5, growth=1):
    """Tokens per plain step's time, on a machine where a block of depth d takes cost(d) steps.

    A block that follows a plain step takes `lone` times that. With `growth=0` the context stays
    short.
    """
    chance, made, spent, factor = random.Random(seed), 0, 0.0, lone
    while made < tokens:
        if plan := policy.choose([{"head": most}], made * growth):
            choice = plan.lead
            accepted = next(
                (n for n in range(choice[1]) if chance.random() >= acceptance), choice[1]
            )
            policy.verified(plan, [accepted], seconds := factor * cost(choice[1]))
        else:
            policy.stepped(seconds := 1.0)
            accepted = 0
        made, spent, factor = made + accepted + 1, spent + seconds, 1 if plan else lone
    return made / spent


@pytest.mark.parametrize("acceptance", [0, 0.2, 0.5, 0.7, 0.95])
@pytest.mark.parametrize(
    "cost", [lambda d: 1.1 + 0.1 * d, lambda d: 1.05 + 0.7 * d, lambda d: 2 + d]
)
@pytest.mark.thinned(2)
def test_the_depth_comes_near_the_best_and_never_costs_much(acceptance, cost):
    best = max(sum(acceptance**n for n in range(d + 1)) / cost(d) for d in range(1, 6))
    assert simulate(DraftPolicy(), acceptance, cost) > max(0.97, 0.9 * best)


def test_a_drafter_that_was_switched_off_comes_back():
    simulate(policy := DraftPolicy(), 0, lambda d: 1.1 + 0.1 * d, 3000)
    assert simulate(policy, 0.9, lambda d: 1.1 + 0.1 * d, 2000) > 2


@pytest.mark.parametrize("slow_block", range(12))
def test_one_slow_block_does_not_switch_a_drafter_off(slow_block):
    blocks = itertools.count()

    def cost(depth):
        return 1.1 + 0.1 * depth + 20 * (next(blocks) == slow_block)

    assert simulate(DraftPolicy(), 0.8, cost, 2000) > 2


def test_slow_early_blocks_and_slow_lone_blocks_do_not_switch_a_good_drafter_off():
    def speed(seed):
        chance, blocks = random.Random(-seed), Counter()

        def cost(depth):
            blocks[depth] += 1
            stall = 6 * (blocks[depth] < 3 or (blocks[depth] < 8 and chance.random() < 0.3))
            return (1.3 + 0.17 * depth) * (1.35 if blocks[depth] < 6 else 1) + stall

        simulate(policy := DraftPolicy(), 0.85, cost, 400, seed, lone=1.35)
        return simulate(policy, 0.85, cost, 400, seed + 99, lone=1.35)

    speeds = sorted(map(speed, range(1, 41)))
    assert speeds[4] > 1.5


def test_noisy_times_do_not_make_a_poor_drafter_look_good():
    chance, policy, chosen = random.Random(0), DraftPolicy(), 0
    for context in range(4000):
        noise = chance.lognormvariate(0, 0.2)
        if plan := policy.choose([{"head": 1}], context):
            policy.verified(plan, [chance.random() < 0.6], 1.7 * noise)
            chosen += 1
        else:
            policy.stepped(noise)
    assert chosen < 800


def test_a_deep_block_is_found_where_a_shallow_one_does_not_pay():
    assert simulate(DraftPolicy(), 0.95, lambda depth: 1.9 + 0.1 * depth) > 1.8


def test_a_lookup_that_keeps_missing_stops_waiting_for_the_gpu():
    policy, waits = DraftPolicy(), []
    speculator, cache = Speculator(SimpleNamespace(kernels=None), policy), ModelCache.empty({})
    row = Drafting(speculator.drafters([1, 2, 3] * 4), 5, lambda: waits.append(0) or 9, None)
    for _ in range(1000):
        assert speculator.plan([row], cache, is_ready=False) is None
        policy.stepped(1)
    assert 0 < len(waits) < 30


def test_the_longest_block_is_reached_where_rows_cost_nothing_until_a_step_up():
    """As with a kernel that takes 8 rows at once."""
    cost = lambda length: 1.3 if length < 8 else 1.7  # noqa: E731
    assert simulate(DraftPolicy(), 1, cost, 20_000, most=15) > 0.9 * 16 / 1.7
    assert simulate(DraftPolicy(), 0.8, cost, 20_000, most=15) > 0.9 * 4.16 / 1.3


def test_costs_are_remembered_between_runs(tmp_path):
    def first_reply(job):
        policy = DraftPolicy(Autotuner(tmp_path / "tuning.json"), job)
        speed = simulate(policy, 0.95, lambda length: 1.2, 150, most=15)
        simulate(policy, 0.95, lambda length: 1.2, 600, most=15)
        policy.save()
        return speed

    cold, warm, other = map(first_reply, ["one model", "one model", "another"])
    assert warm > 1.4 * cold and other == cold


@pytest.mark.parametrize(("rows", "pays"), [(2, True), (16, False)])
def test_a_batch_speculates_only_while_that_pays(rows, pays):
    chance, policy, drafted = random.Random(0), DraftPolicy(), 0
    simulate(policy, 0.8, lambda length: 1.1, 300)  # What holds for one sequence must not mislead.
    for _ in range(500):
        if plan := policy.choose([{"head": 3}] * rows, 0):
            accepted = [int(chance.random() < 0.8) for _ in range(rows)]
            policy.verified(plan, accepted, max(1.1, rows * (1 + plan.lead[1]) / 8))
            drafted += 1
        else:
            policy.stepped(max(1, rows / 8), rows)
    assert drafted > 450 if pays else drafted < 50


def test_a_cost_that_was_stored_on_a_busy_machine_is_replaced(tmp_path):
    def stored_after(cost):
        policy = DraftPolicy(Autotuner(tmp_path / "tuning.json"), "model")
        simulate(policy, 0.9, lambda length: cost, 300, most=1)
        policy.save()
        return [*Autotuner(tmp_path / "tuning.json").recall("model").values()]

    # The last is too near the one before it to be worth a write.
    assert [stored_after(cost) for cost in (5, 1.1, 1.15)] == [[5], [1.1], [1.1]]


def test_costs_are_confirmed_though_short_and_long_contexts_alternate():
    simulate(policy := DraftPolicy(), 0.9, lambda length: 1.1 + 9 * (length > 1), 600, growth=0)
    for _ in range(8):
        speed = simulate(policy, 0.9, lambda length: 1.1, 400, growth=0)
        policy.choose([{"head": 5}], 100_000)
    assert speed > 3


def test_a_long_block_is_found_though_no_short_one_would_pay():
    """A block drafter costs as much for one draft as for seven."""
    assert simulate(DraftPolicy(), 0.8, lambda length: 2.4 + 0.05 * length, most=7) > 1.35


def test_plain_steps_do_not_weigh_the_lengths_again(monkeypatch):
    policy, weighed = DraftPolicy(), []
    best = policy._best
    monkeypatch.setattr(policy, "_best", lambda *x: weighed.append(x) or best(*x))
    simulate(policy, 0, lambda d: 1.5 + 0.1 * d, 1000, growth=0)
    assert 0 < len(weighed) < 30


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_chooses_as_one_that_weighs_every_step_anew(seed):
    chance, policies, drafted = random.Random(seed), (DraftPolicy(), DraftPolicy()), 0
    for step in range(2500):
        rows, rate = 1 + step // 700 % 2, (0.2, 0.8)[step // 300 % 2]
        offers = [
            {name: chance.choice([2, 15]) for name in ("lookup", "head") if chance.random() < 0.8}
            for _ in range(rows)
        ]
        policies[1]._found.clear()
        plan, expected = (policy.choose(offers, 5 * step) for policy in policies)
        assert plan == expected
        drafted, luck = drafted + bool(plan), chance.random()
        for policy in policies:
            if not plan:
                policy.stepped(1.0, rows)
            elif luck > 0.9:
                policy.missed(plan.lead[0])
            else:
                accepted = [x[1] * (luck < rate) if x else 0 for x in plan.choices]
                policy.verified(plan, accepted, 1.1 + 0.05 * plan.lead[1] + luck / 2)
    assert 100 < drafted < 2400
