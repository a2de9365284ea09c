from django.db import models
from django.utils import timezone


class Region(models.TextChoices):
    EU = "eu", "Europe"
    US = "us", "United States"


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.IntegerField(default=0)

    def __str__(self):
        return self.name


class Order(models.Model):
    product = models.ForeignKey(Product, models.PROTECT, related_name="orders")
    quantity = models.PositiveIntegerField()
    region = models.CharField(max_length=2, choices=Region)
    placed_at = models.DateTimeField(default=timezone.now)
    total = models.DecimalField(max_digits=10, decimal_places=2, null=True, blank=True)
    reserved = models.BooleanField(default=False)

    def __str__(self):
        return f"{self.quantity} x {self.product}"


class DailySales(models.Model):
    day = models.DateField()
    region = models.CharField(max_length=2, choices=Region)
    orders = models.PositiveIntegerField()
    revenue = models.DecimalField(max_digits=12, decimal_places=2)

    class Meta:
        verbose_name_plural = "daily sales"
        constraints = [models.UniqueConstraint(fields=["day", "region"], name="shop_one_row_a_day")]

    def __str__(self):
        return f"{self.day} {self.region}"
