"""The classes with which users build a tree of actors: `Actor`, `System` and `Supervisor`."""

from .actor import Actor as Actor
from .added_names import keep_own_names as keep_own_names
from .family import Family as Family
from .parent import (
    Child as Child,
    Parent as Parent,
    Supervisor as Supervisor,
    check_factory as check_factory,
)
from .system import System as System
from .tree import TreeNode as TreeNode, kind_of as kind_of, state_of as state_of
