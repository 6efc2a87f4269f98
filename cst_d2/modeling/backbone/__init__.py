"""Bodies, necks, and the protocol by which a backbone declares its frozen part."""
