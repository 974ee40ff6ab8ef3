"""The servers that ortserve is compared with. These modules run in build/peers."""
