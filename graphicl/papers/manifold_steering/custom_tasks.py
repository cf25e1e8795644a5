"""Custom tasks, which a profile defines under [tasks.NAME]. Every claim about a line or a circle runs on them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from graphicl.errors import SetupError
from graphicl.papers.manifold_steering.tasks import BUILT_IN_TASKS, CURVE_TASKS, Task, build_curve_task, build_tasks
from graphicl.profile import Profile, Section
from graphicl.registry import register_section

PLACEHOLDER = "{entity}"
MAX_PROMPT_COUNT = 5000

_ConceptName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]


def _validate_template(template: str) -> str:
    """Return `template`, or raise ValueError if it has no placeholder."""
    if PLACEHOLDER not in template:
        raise ValueError(
            f"'{template:.60}' has no {PLACEHOLDER} placeholder. Add it where each key of `answers` is substituted"
        )
    return template


class TaskSpec(Section):
    """The definition of one custom task. It has a prompt for each template and each key of `answers`.

    Attributes:
        shape: The geometry of the concepts.
        concepts: The concept names, in their order along the line or circle.
        templates: Prompt texts that contain the placeholder "{entity}".
        answers: The correct concept for each entity that is substituted for the placeholder.
    """

    shape: Literal["circle", "line"]
    concepts: Annotated[list[_ConceptName], Field(min_length=4, max_length=256)]
    templates: Annotated[list[Annotated[str, AfterValidator(_validate_template)]], Field(min_length=1)]
    answers: dict[str, _ConceptName]

    @field_validator("concepts", "templates")
    @classmethod
    def _reject_duplicates(cls, values: list[str]) -> list[str]:
        """Reject duplicate concepts, and duplicate templates, whose prompts would count as independent evidence.

        Concepts of two or more characters are compared in lower case, since their lower-case token is also read.
        """
        normalised = [value.lower() if len(value) > 1 and PLACEHOLDER not in value else value for value in values]
        for index, value in enumerate(values):
            if normalised[index] in normalised[:index]:
                raise ValueError(f"'{value:.60}' is listed twice. Remove the duplicate")
        return values

    @field_validator("answers")
    @classmethod
    def _validate_answers(cls, answers: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        """Check that the set of answers equals the set of concepts, and that the prompt count is within the limit."""
        concepts = info.data.get("concepts", answers.values())
        for entity, answer in answers.items():
            if answer not in concepts:
                raise ValueError(f"the answer to '{entity}' is '{answer}', which is not in `concepts`. Add it there")
        for concept in concepts:
            if concept not in answers.values():
                raise ValueError(
                    f"nothing has the answer '{concept}', so that concept has no centroid. "
                    "Add an entity with that answer to `answers`"
                )
        prompt_count = len(answers) * len(info.data.get("templates", ()))
        if prompt_count > MAX_PROMPT_COUNT:
            raise ValueError(
                f"the task has {prompt_count:,} prompts, and the limit is {MAX_PROMPT_COUNT:,}. "
                "Use fewer `templates` or `answers`"
            )
        return answers

    def build_task(self, name: str) -> Task:
        """Return the task that this specification defines, with no norm penalty."""
        prompts = [
            (template.replace(PLACEHOLDER, entity), self.concepts.index(answer))
            for template in self.templates
            for entity, answer in self.answers.items()
        ]
        return build_curve_task(name, tuple(self.concepts), prompts, is_circle=self.shape == "circle", norm_penalty=0)


@register_section("tasks")
class CustomTasks(Section):
    """The profile's [tasks] section, which maps each custom task's name to its `TaskSpec`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, TaskSpec] = Field(init=False)

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        """Reject a task name that is malformed or that belongs to a built-in task."""
        for name, _ in self:
            if name in build_tasks():
                raise ValueError(f"'{name}' is one of graphicl's tasks. Choose another name")
            if not re.fullmatch(r"\w[\w-]{0,39}", name):
                raise ValueError(f"'{name}' cannot name a task. Use up to 40 letters, digits, - and _")
        return self


def build_custom_tasks(profile: Profile) -> dict[str, Task]:
    """Return the custom tasks of `profile` by name."""
    return {name: spec.build_task(name) for name, spec in profile.tasks}


def get_task(name: str, profile: Profile) -> Task:
    """Return the built-in or custom task called `name`.

    Raises:
        SetupError: If there is no such task.
    """
    tasks = build_tasks() | build_custom_tasks(profile)
    if name not in tasks:
        raise SetupError(f"There is no task '{name}'. Use one of {', '.join(tasks)}.")
    return tasks[name]


def list_task_names(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the built-in tasks, then those of the custom tasks in a profile's raw `settings`."""
    return [*BUILT_IN_TASKS, *_list_custom_task_names(settings)]


def list_curve_names(settings: Mapping[str, Any]) -> list[str]:
    """Return the names in `list_task_names` whose concepts lie on a line or a circle."""
    return [*CURVE_TASKS, *_list_custom_task_names(settings)]


def _list_custom_task_names(settings: Mapping[str, Any]) -> list[str]:
    """Return the custom task names in `settings`, which is not yet validated when claims are collected."""
    section = settings.get("tasks")
    if not isinstance(section, dict):
        return []
    return [name for name in section if name not in BUILT_IN_TASKS]
