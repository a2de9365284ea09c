from django.contrib import admin

from shop.models import DailySales, Order, Product

admin.site.register(Product, list_display=["name", "price", "stock"])
admin.site.register(Order, list_display=["placed_at", "product", "quantity", "region", "total", "reserved"])
admin.site.register(DailySales, list_display=["day", "region", "orders", "revenue"])
