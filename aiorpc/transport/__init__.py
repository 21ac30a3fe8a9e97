"""Moves a session's frames and buffers. Start with `link`; `interfaces` says what a lane has to offer."""
