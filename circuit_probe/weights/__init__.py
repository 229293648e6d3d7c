"""What is read from weights: functions from folded weights to tables."""
