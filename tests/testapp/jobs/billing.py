def charge(customer_id, currency="EUR"):
    return f"{customer_id} {currency}"
