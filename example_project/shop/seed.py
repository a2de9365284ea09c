"""The shop's products and tasks. What is there already, perhaps edited in the admin, is left alone."""

from django_sched import api
from django_sched.models import Task
from shop import jobs
from shop.models import Product

PRICES = {
    "Assam tea": "6.50",
    "Burr grinder": "54.00",
    "Cold brew jar": "18.00",
    "Espresso beans": "11.90",
    "Filter papers": "3.20",
    "Gooseneck kettle": "42.00",
    "Milk jug": "12.50",
    "Sencha": "8.40",
    "Stoneware mug": "9.00",
    "Teapot": "27.00",
}


def seed():
    for name, price in PRICES.items():
        Product.objects.get_or_create(name=name, defaults={"price": price, "stock": 100})
    if not Task.objects.exists():
        add_tasks()


def add_tasks():
    # A diamond: extract, then transform and reserve stock side by side, then load once.
    extract = api.add("@every 30s", jobs.extract, name="extract", timeout="20s")
    transform = api.add("@after", jobs.transform, name="transform", after=[extract])
    reserve = api.add("@after", jobs.reserve_stock, name="reserve stock", after=[extract])
    load = api.add("@after", jobs.load, name="load", after=[transform, reserve])

    # On a clock of its own, but not before the latest load has ended. Pause extract to see it late.
    wait = api.Wait(load, delay="2m")
    api.add("* * * * *", jobs.report, name="report eu", kwargs={"region": "eu"}, after=[wait], deadline="45s")

    # A fan-out: one run of reorder for each product in the list, then one that gets all their results.
    low = api.add("@after", jobs.low_stock, name="low stock", after=[reserve])
    reorder = api.add("@after", jobs.reorder, name="reorder", after=[low], for_each=low)
    api.add("@after", jobs.sum_reorders, name="sum reorders", after=[reorder])

    api.add(
        "@hourly", jobs.import_prices, name="import prices", description="Snoozes until its file is there."
    )

    # A step that waits for a person.
    approval = api.add(
        "*/5 * * * *", jobs.approve_sale, name="approve sale", description="Open its run, and wake it."
    )
    api.add("@after", jobs.announce_sale, name="announce sale", after=[approval])

    # A reminder has no schedule. Each new order gets a one-off run of it, a minute later.
    api.add("@manual", jobs.ask_for_review, name="ask for review")
    api.add("@after", jobs.plan_reviews, name="plan reviews", after=[extract])

    api.add("*/2 * * * *", jobs.take_inventory, name="take inventory", description="Slow, with progress.")
    api.add(
        "@every 1m",
        jobs.sync_supplier,
        name="sync supplier",
        description="Hangs, and is stopped by its timeout.",
        timeout="5s",
        on_timeout=jobs.page,
    )
    api.add(
        "@every 2m",
        jobs.print_labels,
        name="print labels",
        description='Fails, and is retried. Set the region to "eu" to mend it.',
        kwargs={"region": "us"},
        retries=1,
        retry_delay="5s",
    )
    api.add("0 7 * * mon-fri", jobs.restock, name="restock", timezone="Europe/Berlin")
    api.add("@daily", "manage:clearsessions", name="clear sessions")
