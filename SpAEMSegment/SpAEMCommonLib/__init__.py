"""The MRML and Qt pieces that both modules use."""
