"""What one rank computes by itself: convolutions with fewer copies, less arithmetic and less memory."""
