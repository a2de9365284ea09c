"""A library's task that uses the backport on every version of Django, as Wagtail's do."""

from django_tasks import task


@task(takes_context=True)
def kind_of_context(context):
    return type(context).__module__
