"""The base classes of settings: a validated section, and a composition of sections whose keys are written flat."""

from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    GetJsonSchemaHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )

    def with_values(self, **values: Any) -> Any:
        """Return a validated copy in which `values` replace the current ones."""
        return self.model_validate({**self.model_dump(exclude_unset=True), **values})


class ComposedSettings(Section):
    """Settings whose fields are sections. TOML, keyword arguments, dumps and the JSON schema have their keys flat."""

    @classmethod
    def get_flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields of all sections by their flat key."""
        return {key: field for section in cls._get_sections().values() for key, field in section.model_fields.items()}

    @classmethod
    def _get_sections(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _nest_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        sections = cls._get_sections()
        section_names = {key: name for name, section in sections.items() for key in section.model_fields}
        nested: dict[str, dict[str, Any]] = {name: {} for name in sections}
        for key, value in values.items():
            nested[section_names.get(key, next(iter(sections)))][key] = value  # Any section rejects an unknown key.
        return nested

    @model_serializer(mode="wrap")
    def _flatten_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for section in serialize(self).values() for key, value in section.items()}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        sections = [handler.resolve_ref_schema(section) for section in schema["properties"].values()]
        schema["properties"] = {key: field for section in sections for key, field in section["properties"].items()}
        schema["required"] = [key for section in sections for key in section.get("required", ())]
        return reference
