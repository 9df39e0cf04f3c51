"""Catalogue decorators of the built-in stages. Most are broken, so that is the default standing."""

from functools import partial

from casemate.registry import register

register_purifier = partial(register, "purifier", standing="broken")
register_image_purifier = partial(register_purifier, modalities=("image",))
register_audio_purifier = partial(register_purifier, modalities=("audio",))
register_detector = partial(register, "detector", standing="broken")
register_image_detector = partial(register_detector, modalities=("image",))
register_image_table_detector = partial(register_detector, modalities=("image", "table"))
