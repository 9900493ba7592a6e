"""Gossip across institutions, among members that come and go. docs/members.md has the protocol."""
