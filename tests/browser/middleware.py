def strict_csp(get_response):
    """Nothing inline, and nothing from elsewhere."""

    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'; object-src 'none'; form-action 'self'"
        return response

    return middleware
