import subprocess
import sys

SITE = """
import django
from django.conf import settings
from django.template import engines

settings.configure(
    INSTALLED_APPS=["django_sched"],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
)
django.setup()
print(engines["django"].from_string("{{ word }}").render({"word": "drawn"}))
"""


def test_a_site_without_the_admin_can_draw_its_own_templates():
    """Django imports the template tags of every app, whether or not a template loads them."""
    done = subprocess.run([sys.executable, "-c", SITE], capture_output=True, text=True)

    assert done.stdout == "drawn\n", done.stderr
