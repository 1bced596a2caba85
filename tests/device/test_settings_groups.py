from dataclasses import dataclass

import pytest

from kindling.app.cli.commands import COMMANDS, find_command
from kindling.base.errors import UserError
from kindling.base.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Oven(Settings):
    TITLE = "Oven"

    degrees: int = setting(180, "the temperature", most=300)
    fan: bool | None = setting(None, "use the fan")


@dataclass(frozen=True, kw_only=True)
class Cake(Settings):
    eggs: int = setting(2, "the number of eggs")
    oven: Oven = Oven()


@dataclass(frozen=True, kw_only=True)
class Pizza(Settings):
    cheese: str = setting("mozzarella", "the kind of cheese")
    oven: Oven = Oven(degrees=250)


def test_flat_values_go_into_their_groups_and_come_back():
    values = {"eggs": 3, "degrees": 200, "fan": True}
    cake = Cake.from_flat(values)
    assert cake == Cake(eggs=3, oven=Oven(degrees=200, fan=True)) != Cake(eggs=3)
    assert cake.flat() == values


@pytest.mark.parametrize("command", COMMANDS)
def test_every_commands_settings_survive_being_flattened(command):
    settings_class, _ = find_command(command)
    settings = settings_class()
    assert settings.flat().keys() == settings_class.flags().keys()
    assert settings_class.from_flat(settings.flat()) == settings


def test_a_command_may_change_a_groups_default():
    assert [kind.flags()["degrees"].default for kind in (Pizza, Cake, Oven)] == [250, 180, 180]
    assert Pizza.flags()["degrees"].group == "Oven"
    assert Pizza.from_flat({"fan": True}).oven == Oven(degrees=250, fan=True)
    assert [kind.from_flat({"degrees": 180}).changed() for kind in (Pizza, Cake)] == [{"degrees": 180}, {}]


def test_a_value_that_was_given_is_told_from_a_default_that_equals_it():
    given, left_out = Cake.from_flat({"degrees": 180}), Cake.from_flat({})
    assert given == left_out
    assert (given.given(), given.oven.given(), given.changed()) == ({"degrees": 180}, {"degrees": 180}, {})
    assert left_out.given() == Cake.from_flat({"degrees": 180}, explicit=()).given() == {}


def test_an_update_reaches_into_a_group_and_does_not_count_as_the_users():
    cake = Cake.from_flat({"eggs": 2}).updated(fan=True)
    assert (cake.oven, cake.explicit, cake.oven.explicit) == (Oven(fan=True), {"eggs"}, set())


def test_converting_keeps_the_settings_that_both_classes_have():
    pizza = Cake.from_flat({"eggs": 3, "degrees": 200}).convert(Pizza, cheese="feta")
    assert (pizza, pizza.explicit) == (Pizza(cheese="feta", oven=Oven(degrees=200)), {"degrees"})


def test_a_limit_holds_inside_a_group():
    assert Cake().updated(degrees=300).oven.degrees == 300
    with pytest.raises(UserError, match="--degrees must be at most 300"):
        Cake().updated(degrees=301)
