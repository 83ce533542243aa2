"""The codec that a received ``content-type`` names."""

from functools import cache

from twisted_stream.codecs.cbor import CONTENT_TYPE as CBOR
from twisted_stream.codecs.cbor import Cbor
from twisted_stream.codecs.formats import JSON, MESSAGE_PACK
from twisted_stream.codecs.interface import Codec

_cbor = cache(Cbor)


def codec_for(content_type: object) -> Codec:
    """JSON, unless the content type says otherwise."""
    if content_type == MESSAGE_PACK.content_type:
        return MESSAGE_PACK
    return _cbor() if content_type == CBOR else JSON
