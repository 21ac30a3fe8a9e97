"""Moves a session's frames and buffers. `interfaces` says what a lane has to offer, and `link` joins them."""
