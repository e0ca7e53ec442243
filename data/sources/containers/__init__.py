"""What holds images: folders, tar and zip archives, Parquet files. These modules list; `layout` interprets."""
