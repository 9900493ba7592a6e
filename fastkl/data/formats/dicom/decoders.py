"""A plugin that lets pydicom decode with imagecodecs, whose codecs have permissive licences.

pydicom's own choices for JPEG Lossless are libjpeg, under the GPL, and GDCM, which would also take
ordinary JPEG away from Pillow. This plugin comes last, so what was read before is read the same.
"""

from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

from fastkl import extras

_CODECS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(
        (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
        "jpeg2k",
    ),
}


def register() -> None:
    for decoder in map(get_decoder, _CODECS):
        if "fastkl" not in decoder.available_plugins:
            decoder.add_plugin("fastkl", (__name__, "decode"))


def require(syntax: uid.UID) -> None:
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise ValueError(
            f"pydicom has no decoder for its transfer syntax, {syntax.name}. Export it "
            f"uncompressed{_other_decoder(syntax)}"
        ) from None


def _other_decoder(syntax: uid.UID) -> str:
    if syntax in uid.MPEGTransferSyntaxes:
        return ", or decode the video with FFmpeg (LGPL)"
    if syntax.startswith("1.2.840.10008.1.2.4.11"):
        return ", or decode its JPEG XL with libjxl (BSD licence)"
    if syntax in (uid.JPEG2000MCLossless, uid.JPEG2000MC):
        return ", or convert it with GDCM's gdcmconv --raw (BSD licence)"
    if syntax in ("1.2.840.10008.1.2.4.53", "1.2.840.10008.1.2.4.55"):
        return ", or convert it with DCMTK's dcmdjpeg (BSD licence)"
    return ""


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return syntax in _CODECS


def decode(frame: bytes, runner: Any) -> bytes:
    codec, options = _CODECS[runner.transfer_syntax], {}
    if codec != "jpeg2k" and b"\xff\xd9" not in frame:
        raise ValueError("its pixels are cut short")  # libjpeg would make up the rest.
    if codec == "jpeg8" and runner.samples_per_pixel == 3:
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}  # pydicom converts colours itself.
    decoder = getattr(extras.require("imagecodecs", "recipes"), f"{codec}_decode")
    # With no more room than the header asks for, a frame that claims more is refused unread.
    room = bytearray(max(2, runner.bits_allocated // 8) * runner.frame_length("pixels"))
    values = decoder(frame, out=room, **options)
    if codec == "jpeg2k" and runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
