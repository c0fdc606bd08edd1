#!/bin/bash
python -m pytest -rA "$TEST_DIR/test_outputs.py"
