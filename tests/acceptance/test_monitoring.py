import json

from django_sched import api, health
from django_sched.models import Alert
from tests.testapp.jobs import basic
from tests.waiting import ended, wait_for


def test_a_failure_reaches_sentry_the_signals_and_a_slow_mail_server_once(runscheduler, tmp_path):
    def lines(name):
        path = tmp_path / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    env = {"DJANGO_SETTINGS_MODULE": "tests.monitored_settings", "MONITORED_FOLDER": str(tmp_path)}
    task = api.add("@manual", basic.fail_unless, args=[str(tmp_path / "fixed")], name="nightly")
    first = runscheduler(env=env)
    assert health.check().ok

    run = ended(api.run_now(task))
    wait_for(lambda: lines("attempts"))
    [event] = lines("sentry")
    [exception] = event["exception"]["values"]
    assert exception["type"] == "FileNotFoundError"
    assert "fail_unless" in [frame["function"] for frame in exception["stacktrace"]["frames"]]
    assert event["extra"]["run_id"] == run.pk

    # While the mail server hangs:
    run = ended(api.run_now(task))
    wait_for(lambda: lines("signals")[2:] == [[run.pk, "running"], [run.pk, "failed"]])
    assert f"run {run.pk} failed" in first.log
    assert not lines("mail")

    (tmp_path / "answer").touch()
    wait_for(Alert.objects.filter(mailed=True).exists)
    first.terminate()
    assert first.wait(30) == 0
    assert not health.check().ok

    second = runscheduler(env=env)
    ended(api.run_now(task))
    (tmp_path / "fixed").touch()
    ended(api.run_now(task))
    second.terminate()
    assert second.wait(30) == 0
    assert lines("mail") == ['[Django] Task "nightly": failed', '[Django] Task "nightly": recovered']
    assert len(lines("sentry")) == 3
