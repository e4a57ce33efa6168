<annotation>
<filename>5.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>blue</name>
<bndbox><xmin>3</xmin><ymin>7</ymin><xmax>12</xmax><ymax>17</ymax></bndbox></object>
<object><name>red</name>
<bndbox><xmin>17</xmin><ymin>9</ymin><xmax>29</xmax><ymax>19</ymax></bndbox></object>
</annotation>
