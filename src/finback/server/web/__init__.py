"""The web chat: a page, its files, and the renderer of what the model writes."""

from finback.server.web.routes import router

__all__ = ["router"]
