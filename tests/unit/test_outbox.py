from django_sched.remote.outbox import Outbox


def outbox_that_sent(*run_ids):
    outbox = Outbox(lease=10)
    for run_id in run_ids:
        outbox.sent(run_id, 0)
    return outbox


def sends(outbox, now, waiting, claimed=()):
    outbox.review(now, dict.fromkeys(waiting, 0), claimed)
    run_ids = list(outbox.unsent)
    for run_id in run_ids:
        outbox.sent(run_id, now)
    return run_ids


def test_an_unclaimed_run_is_sent_again_ever_more_seldom_up_to_a_limit():
    outbox = outbox_that_sent(1)

    times = [now for now in range(0, 4000, 5) if sends(outbox, now, [1])]

    assert times == [30, 90, 210, 450, 930, 1890, 2850, 3810]


def test_a_long_queue_that_moves_gets_copies_only_of_its_last_message():
    outbox = outbox_that_sent(*range(200))

    copies = [pk for n in range(199) for pk in sends(outbox, 10 * n, range(n + 1, 200), claimed=[n])]

    assert copies == [199] * 6


def test_runs_that_a_later_one_overtook_are_sent_again_once_they_have_waited():
    outbox = outbox_that_sent(1, 2, 3, 4, 5)

    assert sends(outbox, 29, [1, 2, 4, 5], claimed=[3]) == []
    assert sends(outbox, 30, [1, 2, 4, 5]) == [1, 2, 5]


def test_a_run_that_was_cancelled_overtook_nothing():
    assert sends(outbox_that_sent(1, 2, 3), 30, [1, 2]) == [2]


def test_a_copy_does_not_overtake_what_was_sent_after_the_original():
    outbox = outbox_that_sent(1, 2, 3, 4)
    assert sends(outbox, 30, [1, 3, 4], claimed=[2]) == [1, 4]

    assert sends(outbox, 35, [3, 4], claimed=[1]) == []


def test_what_an_earlier_leader_marked_as_sent_is_taken_over():
    outbox = Outbox(lease=10)

    assert sends(outbox, 100, [1, 2, 3]) == [3]
    assert sends(outbox, 105, [1, 2], claimed=[3]) == [1, 2]


def test_runs_that_end_while_the_broker_is_down_are_forgotten():
    outbox = outbox_that_sent(1)
    outbox.add([2, 3])

    assert sends(outbox, 5, [3]) == [3]
    assert list(outbox.unclaimed) == [3]
