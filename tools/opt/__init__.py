"""The parts of norm-opt."""
