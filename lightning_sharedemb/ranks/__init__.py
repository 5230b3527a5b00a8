"""How ranks reach each other, agree, wait, and fail together."""
