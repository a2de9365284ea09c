"""A task's `lock`, such as "customer:{customer_id}", and the text that it comes to for one run."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits

KEY = "key"
_NAME = re.compile(r"\{([^\W\d]\w*)\}")


def names(template: str) -> list[str]:
    """The names in its braces. Raises if they hold anything else."""
    if set("{}") & set(_NAME.sub("", template)):
        raise ValidationError(_('Braces hold a parameter\'s name or key, as in "customer:{customer_id}".'))
    return _NAME.findall(template)


def fill(template: str, arguments: Mapping[str, Any], key: str, item: Any = ...) -> str:
    """A part's `item` stands for the name that `arguments` lack. 7 and "7" give the same text."""

    def text_of(found: re.Match[str]) -> str:
        value = key if found[1] == KEY else arguments.get(found[1], item)
        if value is ...:
            raise ValidationError(_("The task's lock needs a value for %s.") % found[1])
        return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)

    text = _NAME.sub(text_of, template).strip()
    # A column could not hold the others as they are. Nor may an empty value come to no lock at all.
    if template and not (0 < len(text) <= limits.LOCK_LENGTH and text.isprintable()):
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        return f"{ascii(text)[1:-1][: limits.LOCK_LENGTH // 2]}#{digest}"
    return text
