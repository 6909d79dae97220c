"""What a server's workers share: a folder, and files in memory. It may use the helpers beside `settings`."""
