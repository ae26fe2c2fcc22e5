"""From a layer's options to one compiled call. Both Flax APIs name their options alike, so this serves both."""
