"""The types of the values in a config file."""

from typing import Annotated

from msgspec import Meta

# A type's description completes the error "KEY must be ...".
Text = Annotated[str, Meta(description="a string, in quotes")]
Name = Annotated[str, Meta(min_length=1, description="a string that is not empty")]
File = Annotated[str, Meta(min_length=1, description="a file's path")]
Flag = Annotated[bool, Meta(description="true or false")]
Whole = Annotated[int, Meta(description="a whole number")]
Seconds = Annotated[int | float, Meta(description="a number of seconds, such as 30 or 0.5")]
