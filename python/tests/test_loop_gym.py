"""The adapter for Gymnasium's environments and those like them."""

import random

import numpy as np
import pytest
from loop_world import Student, Teacher, make_loop, verdicts

from frontier_opd.loop import GymEnvironment, Response


def saying(model, action):
    return model(lambda context: Response(action, [len(context.history)]))


@pytest.mark.parametrize(("name", "settings"), [("CartPole-v1", {}), ("FrozenLake-v1", {"desc": ["SFFF", "FFFF"]})])
def test_random_gymnasium_environment_replays(name, settings):
    gymnasium = pytest.importorskip("gymnasium")

    def environment():
        return GymEnvironment(lambda task: gymnasium.make(name, max_episode_steps=6, **settings), action=int)

    student, teacher = saying(Student, "1"), saying(Teacher, "0")
    result = make_loop(student, teacher, environment, tasks=[1, 2, "three"], trajectories=2, workers=2).run()
    assert result.trials and all(trial["replay_succeeded"] for trial in result.trials)
    assert [row["done"] for row in result.rollouts] == ([False] * 5 + [True]) * 6
    states = [tuple(row["state"] for row in result.rollouts[start : start + 6]) for start in range(0, 36, 6)]
    assert states[::2] == states[1::2] and len(set(states)) == 3
    assert result.metrics()["rollouts/reward"] == (6 if name == "CartPole-v1" else 0)


class Dice:
    """Seeds the global generators and draws from them, as GEM's games do."""

    def reset(self, seed=None):
        random.seed(seed)
        np.random.seed(seed)
        return "roll", {}

    def step(self, action):
        return f"{random.random()} {np.random.random()}", 0, False, False, {}


class UnseededDice(Dice):
    def reset(self):
        return str(random.random()), {}


class DiceSeededOnce(Dice):
    def __init__(self):
        random.seed(1)

    def reset(self):
        return "roll", {}


@pytest.mark.parametrize("dice", [Dice, UnseededDice, DiceSeededOnce])
@pytest.mark.parametrize("workers", [1, 4])
def test_episodes_do_not_share_the_global_generators(dice, workers):
    def run(**options):
        def environment():
            return GymEnvironment(lambda task: dice())

        return make_loop(saying(Student, "a"), saying(Teacher, "b"), environment, [1, 2, 3], **options).run()

    before = random.getstate(), np.random.get_state()[1].tolist()
    interleaved = run(workers=workers)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert [trial["replay_succeeded"] for trial in interleaved.trials] == [True] * 12
    assert interleaved == run(batch_size=1)


def test_other_shared_state_fails_the_replay():
    shared = random.Random(0)

    class Sharing:
        def reset(self, seed):
            shared.seed(seed)
            return "start", {}

        def step(self, action):
            return str(shared.random()), 0, False, False, {}

    def environment():
        return GymEnvironment(lambda task: Sharing())

    result = make_loop(saying(Student, "a"), saying(Teacher, "b"), environment, [1, 2], budget=1, trajectories=2).run()
    assert verdicts(result) == ["replay_failed"] * 2


def test_one_environment_for_two_episodes_is_refused():
    dice = Dice()
    with pytest.raises(ValueError, match="one environment for two episodes"):
        make_loop(saying(Student, "a"), environment=lambda: GymEnvironment(lambda task: dice), trajectories=2).run()


class Game:
    """Answers as TextWorld does: four values, the score so far, and one info that it changes in place."""

    __module__ = "textworld.gym"

    def __init__(self, log):
        self.log, self.info = log, {}

    def reset(self):
        self.score = 0
        self.info |= {"admissible_commands": ["look", "win"], "description": "A hall.", "inventory": "", "won": False}
        return "Welcome! A hall.", self.info

    def step(self, action):
        self.score += {"win": 2, "look": 1}.get(action, 0)
        self.info |= {"won": action == "win", "facts": [object()]}
        return f"You {action}.", self.score, action == "win", self.info

    def close(self):
        self.log.append("closed")


def test_textworlds_answers():
    log = []
    adapter = GymEnvironment(lambda task: log.append(task) or Game(log))
    first, key = adapter.reset("a"), adapter.state_key()
    steps = [adapter.step(action) for action in ("look", "dance", "win")]
    assert [(str(s.observation), s.legal, s.reward, s.success, s.done) for s in steps] == [
        ("You look.", True, 1, False, False),
        ("You dance.", False, 0, False, False),
        ("You win.", True, 2, True, True),
    ]
    assert (first.info["won"], adapter.state_key()) == (False, key)
    assert sorted(steps[0].info) == ["admissible_commands", "description", "inventory", "won"]
    adapter.reset("a")
    assert adapter.step("look").reward == 1
    adapter.reset("b")
    adapter.close()
    assert log == ["a", "b", "closed", "closed"]


def test_board_in_the_infos_suffix_is_shown_and_is_part_of_the_state():
    class Board(Dice):
        def step(self, action):
            return "You moved.", 0, False, False, {"suffix": action}

    adapter = GymEnvironment(lambda task: Board())
    adapter.reset(0)
    shown, keys = zip(*((str(adapter.step(board).observation), adapter.state_key()) for board in "xz"), strict=True)
    assert (shown, len(set(keys))) == (("You moved.\nx", "You moved.\nz"), 2)


def test_own_rules_for_actions_and_states():
    adapter = GymEnvironment(lambda task: Dice(), action=int, legal=lambda _, action: action == "1", key=lambda _: 7)
    first = adapter.reset(0)
    unparsed = adapter.step("one")
    assert (unparsed.observation, unparsed.legal, adapter.state_key()) == (first, False, 7)
    assert [adapter.step(action).legal for action in "12"] == [True, False]


def test_large_arrays_that_print_alike_are_different_states():
    class Screen:
        pixels = np.zeros(5000)

        def reset(self, seed):
            return self.pixels, {}

        def step(self, action):
            self.pixels[2500] += 1
            return self.pixels, 0, False, False, {}

    adapter = GymEnvironment(lambda task: Screen())
    first, key = adapter.reset(0), adapter.state_key()
    adapter.step("paint")
    assert (adapter.state_key() != key, first.observation.any()) == (True, False)


@pytest.mark.parametrize("answer", ["4", "-1", "1" + "0" * 30])
def test_answer_outside_a_discrete_space_is_illegal(answer):
    gymnasium = pytest.importorskip("gymnasium")
    adapter = GymEnvironment(lambda task: gymnasium.make("FrozenLake-v1"), action=int)
    first = adapter.reset(0)
    refused = adapter.step(answer)
    assert (refused.observation, refused.legal, adapter.step("3").legal) == (first, False, True)


class Chores:
    """Each reset moves on to the next game."""

    def __init__(self, task):
        self.games = iter(range(100 * task, 1000))

    def reset(self):
        self.game, self.turn = next(self.games), 0
        return f"House {self.game}.", {}

    def step(self, action):
        self.turn += 1
        return f"House {self.game}, room {self.turn}.", 0.0, False, {}


class SeededChores(Chores):
    """As in the older Gym, it is random until it is seeded."""

    def __init__(self, task):
        self.games = iter(random.SystemRandom().sample(range(1000), 1000))

    def seed(self, seed):
        super().__init__(seed)


class BatchedChores(Chores):
    """TextWorld's batched form, which ALFWorld builds."""

    __module__ = "textworld.gym.envs"
    batch_size = 1

    def seed(self, seed):
        pytest.fail("this would undo the choice of game that make has made")

    def reset(self):
        return [super().reset()[0]] * self.batch_size, {"admissible_commands": [["a", "b"]] * self.batch_size}

    def step(self, actions):
        (action,) = actions
        return [super().step(action)[0]], (self.turn,), (False,), {"admissible_commands": [["a", "b"]], "won": [False]}


@pytest.mark.parametrize("chores", [Chores, SeededChores, BatchedChores])
def test_every_episode_of_a_task_is_the_same_game(chores):
    student, teacher = saying(Student, "a"), saying(Teacher, "b")
    result = make_loop(student, teacher, lambda: GymEnvironment(chores), [1, 2], trajectories=3, batch_size=2).run()
    starts = [row["observation"] for row in result.rollouts if row["turn"] == 0]
    assert starts == ["House 100."] * 3 + ["House 200."] * 3
    assert [trial["replay_succeeded"] for trial in result.trials] == [True] * 8


def test_textworlds_batched_form_is_played_as_one_game():
    adapter = GymEnvironment(BatchedChores)
    adapter.reset(0)
    steps = [adapter.step(action) for action in "ac"]
    assert [(step.legal, step.reward, step.success, step.done) for step in steps] == [
        (True, 1, False, False),
        (False, 1, False, False),
    ]
    with pytest.raises(ValueError, match="2 games at once; make it with batch_size=1"):
        GymEnvironment(type("Two", (BatchedChores,), {"batch_size": 2})).reset(0)
