"""Everything that touches Paddle's private names. tests/unit/backend/test_paddle_facts.py pins what it assumes."""
