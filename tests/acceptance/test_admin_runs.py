"""A real job, followed through the admin's pages. `tests/remote` does the same on remote executors."""

from django_sched import api
from tests.admin.pages import visit
from tests.testapp.jobs import watched
from tests.waiting import wait_for


def watch_cancel_and_time_out(client, folder, executor=""):
    def page_once_it_says(run, text):
        return wait_for(lambda: text in (page := visit(client, "run_change", run)).words and page)

    task = api.add("@manual", watched.two_steps, args=[str(folder)], executor=executor)
    run = api.run_now(task)
    page_once_it_says(run, "Output step 1")
    (folder / "1").touch()
    page = page_once_it_says(run, "step 1 step 2")
    assert "2 / 3" in page.words
    page.follow("Cancel run").press("Yes, cancel it")
    assert "step 1 step 2" in page_once_it_says(run, "cancelled by admin").words

    api.add("@manual", watched.two_steps, name=task.name, timeout="1s", on_timeout=watched.silent_callback)
    page = page_once_it_says(api.run_now(task), "The callback completed")
    assert "step 2 --- Timeout callback tests.testapp.jobs.watched.silent_callback" in page.words
    assert "in two_steps" in page.words


def test_output_cancel_and_the_timeout_callback_show_on_the_page(runscheduler, admin_client, tmp_path):
    runscheduler()
    watch_cancel_and_time_out(admin_client, tmp_path)
