from django_sched.models import Task


def test_add(admin_client):
    data = {
        "name": "a",
        "action": "tests.testapp.jobs.basic.nothing",
        "schedule": "@daily",
        "enabled": "on",
        "dependencies-TOTAL_FORMS": 0,
        "dependencies-INITIAL_FORMS": 0,
    }
    assert admin_client.post("/admin/django_sched/task/add/", data).status_code == 302
    for page in ("", "add/", f"{Task.objects.get().pk}/change/"):
        assert admin_client.get(f"/admin/django_sched/task/{page}").status_code == 200
