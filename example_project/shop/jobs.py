"""Plain functions. Because this module is called `jobs`, the admin offers each of them as an action."""

import csv
import logging
import random
import time
from datetime import timedelta
from decimal import Decimal

from django.conf import settings
from django.core.mail import mail_admins
from django.db import transaction
from django.db.models import Count, F, Sum
from django.db.models.functions import TruncDate

from django_sched import api
from shop.models import DailySales, Order, Product, Region

logger = logging.getLogger(__name__)

TAX = {Region.EU: Decimal("1.20"), Region.US: Decimal("1.07")}
CARRIERS = {Region.EU: "Parcel Post"}


def extract():
    """Fetch new orders from the storefront, which here makes them up."""
    products = list(Product.objects.all())
    orders = Order.objects.bulk_create(
        Order(product=product, quantity=random.randint(1, 4), region=random.choice(Region.values))
        for product in random.sample(products, len(products) // 2)
    )
    print(f"Fetched {len(orders)} orders.")
    return {"orders": len(orders)}


def transform():
    """Work out the total, with tax, of each new order."""
    orders = list(Order.objects.filter(total=None).select_related("product"))
    for order in orders:
        order.total = round(order.product.price * order.quantity * TAX[order.region], 2)
    Order.objects.bulk_update(orders, ["total"])
    return {"priced": len(orders)}


@transaction.atomic
def reserve_stock():
    """Take what new orders need out of stock."""
    orders = list(Order.objects.filter(reserved=False).select_for_update())
    for order in orders:
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") - order.quantity)
        order.reserved = True
    Order.objects.bulk_update(orders, ["reserved"])
    return {"reserved": len(orders)}


def load():
    """Sum the priced orders by day and region."""
    if run := api.current_run():
        print(f"The prerequisites returned {run.results}.")
    sums = (
        Order.objects.exclude(total=None)
        .values("region", day=TruncDate("placed_at"))
        .annotate(orders=Count("pk"), revenue=Sum("total"))
    )
    for row in sums:
        DailySales.objects.update_or_create(day=row["day"], region=row["region"], defaults=row)
    return {"rows": len(sums)}


def report(region="eu"):
    """Print a region's sales for the last seven days that had any."""
    days = DailySales.objects.filter(region=region).order_by("-day")[:7]
    for day in days:
        print(f"{day.day}  {day.orders:4} orders  {day.revenue:10}")
    return {"region": region, "orders": sum(day.orders for day in days)}


def restock(below=20, up_to=100):
    """Fill the shelves that run low."""
    return {"restocked": Product.objects.filter(stock__lt=below).update(stock=up_to)}


def take_inventory(seconds_each=1.5):
    """Count each product slowly, reporting progress."""
    run, products = api.current_run(), list(Product.objects.order_by("name"))
    for done, product in enumerate(products, start=1):
        time.sleep(seconds_each)
        print(f"{product}: {product.stock} in stock")
        if run:
            run.progress(done, len(products))


def sync_supplier():
    """Ask a supplier who never answers for prices, so that the task's timeout has to stop it."""
    print(f"Asking the supplier for {Product.objects.count()} prices...")
    time.sleep(3600)


def print_labels(region="us"):
    """Print shipping labels. It fails for a region that has no carrier."""
    carrier = CARRIERS[region]
    for order in Order.objects.filter(region=region).select_related("product").order_by("-placed_at")[:10]:
        print(f"{carrier}: {order}")


def low_stock(below=100):
    """List the products that run low. Each item of the list gets a run of `reorder`."""
    return list(Product.objects.filter(stock__lt=below).values_list("name", flat=True))


def reorder(name, up_to=100):
    """Order one product from its supplier, and return how many."""
    quantity = up_to - Product.objects.get(name=name).stock
    print(f"Ordered {quantity} x {name}.")
    return quantity


def sum_reorders():
    """Add up what the runs of `reorder` returned."""
    return sum(api.current_run().results["reorder"])


def import_prices():
    """Wait, holding no worker, until the supplier has left `prices.csv` beside manage.py. Then read it."""
    path = settings.BASE_DIR / "prices.csv"
    if not path.exists():
        raise api.Snooze("15s", f"Waiting for {path}, with lines such as: Teapot,29.00")
    with path.open(newline="", encoding="utf-8-sig") as file:
        prices = dict(filter(None, csv.reader(file)))
    changed = sum(Product.objects.filter(name=name).update(price=price) for name, price in prices.items())
    path.unlink()
    return {"changed": changed}


def approve_sale():
    """Wait for a person to press Wake on this run's page. Any value but `true` or none turns it down."""
    if not (woken := api.current_run().woken):
        raise api.Snooze("1d", "Waiting for someone to approve the sale.")
    if woken.value is not True and woken.value is not None:
        raise api.Skip(f"{woken.by} turned the sale down.")
    return {"approved_by": woken.by}


def announce_sale():
    """Tell the customers, once the sale has been approved."""
    print(f"Sale! {Product.objects.count()} products are reduced.")


def plan_reviews():
    """Set a reminder for each new order. Its key makes it safe to do so twice."""
    since = api.current_run().scheduled_for
    for order in Order.objects.filter(placed_at__gte=since):
        when = order.placed_at + timedelta(minutes=1)
        api.run_at("ask for review", when, kwargs={"order_id": order.pk}, key=f"order {order.pk}")


def ask_for_review(order_id):
    """Remind a customer to review an order."""
    if not (order := Order.objects.filter(pk=order_id).first()):
        raise api.Skip("There is no such order.")
    print(f"How do you like your {order.product}?")


def page(run):
    """Tell the site's admins that a run timed out."""
    logger.warning("%s timed out; paging the admins.", run.task.name)
    mail_admins(f"{run.task.name} timed out", run.error)
