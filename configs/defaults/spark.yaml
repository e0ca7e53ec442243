# SparK's defaults, for a few hundred to a few hundred thousand images. The model, batch, input size, length,
# decoder width and rate are fitted to the data.
method: spark
views: crop
large_views: 1
small_views: 0
mask: 0.6
opt: lamb
wd: 0.04
wde: 0.2
clip: 5
